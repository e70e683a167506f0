# A node's zone label is followed live. This has a file to itself, since it changes the nodes.
scenarios:
  - name: node4 has no zone
    endpoints: [{host: pod1a, forZones: [a]}, {host: pod3a, forZones: [b]}]
    checks:
      - {from: client4, to: clusterIP, expect: [pod1a, pod3a]}
    then:
      - name: it joins zone b
        zones: {node4: b}
        checks:
          - {from: client4, to: clusterIP, expect: pod3a}
      - name: it moves to zone a, which node1 leaves
        zones: {node4: a, node1: ""}
        checks:
          - {from: client4, to: clusterIP, expect: pod1a}
          - {from: client1, to: clusterIP, expect: [pod1a, pod3a]}
