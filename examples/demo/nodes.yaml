# Three nodes in two zones. Each agent finds its devices and its pods' addresses here.
apiVersion: v1
kind: Node
metadata:
  name: node1
  labels:
    topology.kubernetes.io/zone: east
spec:
  podCIDRs: [10.244.1.0/24, "fd00:10:244:1::/64"]
status:
  addresses:
    - {type: InternalIP, address: 192.168.10.11}
    - {type: InternalIP, address: "fd00:192:168:10::b"}
---
apiVersion: v1
kind: Node
metadata:
  name: node2
  labels:
    topology.kubernetes.io/zone: east
spec:
  podCIDRs: [10.244.2.0/24, "fd00:10:244:2::/64"]
status:
  addresses:
    - {type: InternalIP, address: 192.168.10.12}
    - {type: InternalIP, address: "fd00:192:168:10::c"}
---
apiVersion: v1
kind: Node
metadata:
  name: node3
  labels:
    topology.kubernetes.io/zone: west
spec:
  podCIDRs: [10.244.3.0/24, "fd00:10:244:3::/64"]
status:
  addresses:
    - {type: InternalIP, address: 192.168.10.13}
    - {type: InternalIP, address: "fd00:192:168:10::d"}
