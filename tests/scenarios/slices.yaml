# How slices and their ports join a Service. Pods answer on port 9090 as `NAME:9090`.
scenarios:
  - name: several slices add up
    slices: [{endpoints: [pod1a, pod2a]}, {endpoints: [pod2a, pod3a]}, {endpoints: []}]
    checks:
      - {from: client1, to: clusterIP, expect: [pod1a, pod2a, pod3a]}
    then:
      - name: one of two copies goes
        slices: [{endpoints: [pod1a]}, {endpoints: [pod2a, pod3a]}]
        checks:
          - {from: client1, to: clusterIP, expect: [pod1a, pod2a, pod3a]}
      - name: a slice is deleted
        slices: [{endpoints: [pod1a]}]
        checks:
          - {from: client1, to: clusterIP, expect: pod1a}

  - name: a named port has another number in each slice
    slices:
      - endpoints: [pod1a]
      - endpoints: [pod2a]
        with: {ports: [{name: tcp, port: 9090}, {name: udp, port: 9090, protocol: UDP}]}
    checks:
      - {from: client1, to: clusterIP, expect: [pod1a, "pod2a:9090"]}

  - name: ports join by name and protocol
    spec:
      ports:
        - {name: first, port: 80, targetPort: 9090}
        - {name: second, port: 81}
        - {name: third, port: 81, protocol: UDP}
        - {name: other-protocol, port: 82}
        - {name: missing, port: 8080}
    slices:
      - endpoints: [pod2a]
        with:
          ports:
            - {name: first, port: 8080}
            - {name: second, port: 9090}
            - {name: third, port: 8080, protocol: UDP}
            - {name: other-protocol, port: 8080, protocol: UDP}
    checks:
      - {from: client1, to: clusterIP, protocol: TCP, expect: pod2a}
      - {from: client1, to: clusterIP, protocol: UDP, expect: reject}
      - {from: client1, to: clusterIP, port: 81, protocol: TCP, expect: "pod2a:9090"}
      - {from: client1, to: clusterIP, port: 81, protocol: UDP, expect: pod2a}
      - {from: client1, to: clusterIP, port: 82, expect: reject}
      - {from: client1, to: clusterIP, port: 8080, expect: reject}

  - name: an empty name is a name, and a port without a number is skipped
    spec: {ports: [{port: 80}]}
    slices:
      - {endpoints: [pod2a], with: {ports: [{name: "", port: 8080}]}}
      - {endpoints: [pod3a], with: {ports: [{name: ""}]}}
      - {endpoints: [pod4a]}
    checks:
      - {from: client1, to: clusterIP, protocol: TCP, expect: pod2a}

  - name: slices that do not belong
    slices:
      - endpoints: [pod1a]
      - {endpoints: [pod2a], with: {metadata: {labels: {service.kubernetes.io/headless: ""}}}}
      - {endpoints: [pod3a], with: {metadata: {labels: {kubernetes.io/service-name: null}}}}
      - {endpoints: [pod4a], with: {metadata: {namespace: kube-public}}}
      - {endpoints: [], with: {addressType: FQDN, endpoints: [{addresses: [backend.example]}]}}
    checks:
      - {from: client1, to: clusterIP, expect: pod1a}
