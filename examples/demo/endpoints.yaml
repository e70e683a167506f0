# The Service's backends: the first pod of each node. In a cluster, a controller writes these.
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-ipv4
  labels:
    kubernetes.io/service-name: web
addressType: IPv4
ports:
  - name: http
    port: 8080
endpoints:
  - {addresses: [10.244.1.2], nodeName: node1, zone: east}
  - {addresses: [10.244.2.2], nodeName: node2, zone: east}
  - {addresses: [10.244.3.2], nodeName: node3, zone: west}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-ipv6
  labels:
    kubernetes.io/service-name: web
addressType: IPv6
ports:
  - name: http
    port: 8080
endpoints:
  - {addresses: ["fd00:10:244:1::2"], nodeName: node1, zone: east}
  - {addresses: ["fd00:10:244:2::2"], nodeName: node2, zone: east}
  - {addresses: ["fd00:10:244:3::2"], nodeName: node3, zone: west}
