# Answers HTTP with its name on 8080, and echoes on 9000.
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  strategy: {rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}}
  template:
    metadata: {labels: {app: web}}
    spec:
      # As process 1 it ignores SIGTERM, so it serves for this long after it is told to stop.
      terminationGracePeriodSeconds: 15
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: {matchLabels: {app: web}}
              matchLabelKeys: [pod-template-hash]
      containers:
        - name: web
          image: localhost/toolbox:1
          command: [busybox, sh, -c]
          args:
            - |
              mkdir /www; hostname >/www/index.html
              nc -ll -p 9000 -e busybox cat &
              exec busybox httpd -f -p 8080 -h /www
          readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1, timeoutSeconds: 10}
          livenessProbe: {tcpSocket: {port: 8080}, periodSeconds: 5, timeoutSeconds: 10}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  selector: {app: web}
  ipFamilyPolicy: RequireDualStack
  clusterIPs: [10.96.0.80, "fd00:10:96::80"]
  clusterIP: 10.96.0.80
  ports:
    - {name: http, port: 80, targetPort: 8080, nodePort: 30080}
    - {name: echo, port: 7, targetPort: 9000, nodePort: 30007}
---
# Sends the tests' requests, and serves a hostPort.
apiVersion: v1
kind: Pod
metadata: {name: client, labels: {app: client}}
spec:
  nodeSelector: {kubernetes.io/hostname: node1}
  terminationGracePeriodSeconds: 1
  containers:
    - name: client
      image: localhost/toolbox:1
      command: [busybox, sh, -c, "mkdir /www; hostname >/www/index.html; exec busybox httpd -f -p 8080 -h /www"]
      ports: [{containerPort: 8080, hostPort: 8888}]
      readinessProbe: {httpGet: {port: 8080}, periodSeconds: 2, timeoutSeconds: 10}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: coredns}
rules:
  - apiGroups: ["", discovery.k8s.io]
    resources: [endpoints, endpointslices, namespaces, pods, services]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: coredns}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: coredns}
subjects: [{kind: ServiceAccount, name: coredns, namespace: kube-system}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: coredns, namespace: kube-system}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: coredns, namespace: kube-system}
data:
  Corefile: |
    .:53 {
        errors
        ready
        kubernetes cluster.local
    }
---
# It reaches the API server through the `kubernetes` ClusterIP, and is not ready until it has.
apiVersion: v1
kind: Pod
metadata: {name: coredns, namespace: kube-system, labels: {app: coredns, app.kubernetes.io/name: coredns}}
spec:
  nodeSelector: {kubernetes.io/hostname: node2}
  serviceAccountName: coredns
  dnsPolicy: Default
  terminationGracePeriodSeconds: 1
  containers:
    - name: coredns
      image: localhost/coredns:1
      args: [-conf, /etc/coredns/Corefile]
      readinessProbe: {httpGet: {path: /ready, port: 8181}, periodSeconds: 2, timeoutSeconds: 10}
      volumeMounts: [{name: config, mountPath: /etc/coredns}]
  volumes: [{name: config, configMap: {name: coredns}}]
---
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec:
  selector: {app: coredns}
  clusterIP: 10.96.0.10
  ports: [{port: 53, protocol: UDP}]
