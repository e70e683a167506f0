# Which endpoints are chosen. node1 and node2 are in zone a, node3 is in b, and node4 has no zone.
scenarios:
  - name: only ready endpoints
    endpoints:
      - pod1a # no conditions at all
      - {host: pod2a, state: ready}
      - {host: pod1b, state: notReady}
      - {host: pod2b, state: draining}
      - {host: pod3a, state: stopped}
      - {host: pod3b, state: published}
    checks:
      - {from: client1, to: clusterIP, expect: [pod1a, pod2a, pod3b]}

  - name: draining endpoints are the last resort, whatever their hints
    endpoints:
      - {host: pod1a, state: draining, forZones: [a], forNodes: [node1]}
      - {host: pod3a, state: draining, forZones: [b], forNodes: [node3]}
      - {host: pod2a, state: stopped}
      - {host: pod2b, state: notReady}
    checks:
      - {from: client1, to: clusterIP, expect: [pod1a, pod3a]}
    then:
      - name: one becomes ready
        endpoints: [{host: pod1a, state: draining}, pod2b]
        checks:
          - {from: client1, to: clusterIP, expect: pod2b}
      - name: none serves
        endpoints: [{host: pod1a, state: stopped}, {host: pod2b, state: notReady}]
        checks:
          - {from: client1, to: clusterIP, expect: reject}

  - name: zone hints
    spec: {type: NodePort}
    endpoints:
      - {host: pod1a, forZones: [a]}
      - {host: pod2a, forZones: [a, b]}
      - {host: pod3a, forZones: [b]}
    checks:
      - {from: [client1, node1], to: clusterIP, expect: [pod1a, pod2a]}
      - {from: client3, to: clusterIP, expect: [pod2a, pod3a]}
      - {from: client4, to: clusterIP, expect: [pod1a, pod2a, pod3a]}
      - {from: outside, to: nodePort, at: node3, expect: [pod2a, pod3a], source: node3}

  - name: no hint names this zone
    endpoints: [{host: pod3a, forZones: [b]}, {host: pod4a, forZones: [c]}]
    checks:
      - {from: client1, to: clusterIP, expect: [pod3a, pod4a]}
      - {from: client3, to: clusterIP, expect: pod3a}

  - name: a ready endpoint lacks its zone hint
    endpoints: [{host: pod1a, forZones: [a]}, {host: pod3a, forZones: [b]}, pod3b]
    checks:
      - {from: client1, to: clusterIP, expect: [pod1a, pod3a, pod3b]}
    then:
      - name: it is no longer ready
        endpoints:
          - {host: pod1a, forZones: [a]}
          - {host: pod3a, forZones: [b]}
          - {host: pod3b, state: notReady}
        checks:
          - {from: client1, to: clusterIP, expect: pod1a}

  - name: the only endpoint for this zone is not ready
    endpoints: [{host: pod1a, state: draining, forZones: [a]}, {host: pod3a, forZones: [b]}]
    checks:
      - {from: client1, to: clusterIP, expect: pod3a}

  - name: node hints, then zone hints, then everything
    endpoints:
      - {host: pod1a, forNodes: [node1], forZones: [a]}
      - {host: pod1b, forNodes: [node1], forZones: [a]}
      - {host: pod3a, forNodes: [node3, node1], forZones: [b]}
    checks:
      - {from: client1, to: clusterIP, expect: [pod1a, pod1b, pod3a]}
      - {from: client3, to: clusterIP, expect: pod3a}
      - {from: client2, to: clusterIP, expect: [pod1a, pod1b]}
      - {from: client4, to: clusterIP, expect: [pod1a, pod1b, pod3a]}

  - name: node hints need no zone
    endpoints: [{host: pod1a, forNodes: [node1]}, {host: pod4a, forNodes: [node4]}]
    checks:
      - {from: client4, to: clusterIP, expect: pod4a}
      - {from: client2, to: clusterIP, expect: [pod1a, pod4a]}

  - name: a ready endpoint lacks its node hint
    endpoints:
      - {host: pod1a, forNodes: [node1], forZones: [a]}
      - {host: pod2a, forZones: [a]}
      - {host: pod3a, forNodes: [node3], forZones: [b]}
    checks:
      - {from: client1, to: clusterIP, expect: [pod1a, pod2a]}

  - name: only hints count
    metadata: {annotations: {service.kubernetes.io/topology-mode: Auto}}
    spec: {trafficDistribution: PreferClose}
    endpoints: [{host: pod1a, with: {zone: a}}, {host: pod3a, with: {zone: b}}]
    checks:
      - {from: client1, to: clusterIP, expect: [pod1a, pod3a]}

  - name: hints do not touch the local list
    spec: {type: NodePort, internalTrafficPolicy: Local, externalTrafficPolicy: Local}
    endpoints:
      - {host: pod1a, forZones: [a], forNodes: [node1]}
      - {host: pod1b, forZones: [b], forNodes: [node3]}
      - {host: pod2a, forZones: [a], forNodes: [node1]}
    checks:
      - {from: client1, to: clusterIP, expect: [pod1a, pod1b]}
      - {from: outside, to: nodePort, expect: [pod1a, pod1b]}
      - {from: client1, to: nodePort, expect: [pod1a, pod2a]}

  - name: local draining endpoints beat remote ready ones
    spec: {type: NodePort, internalTrafficPolicy: Local, externalTrafficPolicy: Local}
    endpoints: [{host: pod1a, state: draining}, {host: pod1b, state: stopped}, pod2a]
    checks:
      - {from: client1, to: clusterIP, expect: pod1a}
      - {from: outside, to: nodePort, expect: pod1a}
      - {from: client1, to: nodePort, expect: pod2a}
    then:
      - name: a local one is ready
        endpoints: [{host: pod1a, state: draining}, pod1b, pod2a]
        checks:
          - {from: client1, to: clusterIP, expect: pod1b}
      - name: only a remote draining one is left
        endpoints: [{host: pod2a, state: draining}]
        checks:
          - {from: client1, to: clusterIP, expect: drop}
          - {from: outside, to: nodePort, expect: drop}
          - {from: client1, to: nodePort, expect: pod2a}

  - name: only nodeName makes an endpoint local
    spec: {internalTrafficPolicy: Local}
    endpoints: [{host: pod1a, with: {nodeName: null}}, {host: pod2a, with: {nodeName: node1}}]
    checks:
      - {from: client1, to: clusterIP, expect: pod2a}
      - {from: client2, to: clusterIP, expect: drop}
