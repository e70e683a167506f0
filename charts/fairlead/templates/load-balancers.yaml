{{- /* The rights to give out addresses, and the policy that confines them. */ -}}
{{- $values := include "fairlead.loadBalancer" . | fromJson }}
{{- if $values.pools }}
{{- $name := "fairlead-load-balancers" }}
{{- $metadata := dict "name" $name "labels" (include "fairlead.labels" (list . dict) | fromYaml) }}
{{- $namespaced := merge (dict "namespace" $values.namespace) $metadata }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" "fairlead" "namespace" .Release.Namespace) }}
{{- /* Each range's ends, and how many of their bits count. */}}
{{- $ends := list }}
{{- $lengths := list }}
{{- range $values.pools }}
{{- range .addresses }}
{{- $parts := splitList "/" (nospace .) }}
{{- $pair := splitList "-" (first $parts) }}
{{- $ends = append $ends (list (first $pair) (last $pair)) }}
{{- $lengths = append $lengths (ternary (atoi (last $parts)) (ternary 128 32 (contains ":" .)) (contains "/" .)) }}
{{- end }}
{{- end }}
# The right to create cannot be limited by name, so the agents do not make it.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {{ toJson $namespaced }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ toJson $namespaced }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{ toJson $namespaced }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ toJson $subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{ toJson $metadata }}
rules:
  - apiGroups: [""]
    resources: [services/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: {{ toJson $subjects }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{ toJson $metadata }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [services/status]
      - apiGroups: [coordination.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [leases]
        resourceNames: [{{ $name }}]
  matchConditions:
    - name: is-an-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:fairlead"
  variables:
    - name: node
      expression: request.userInfo.?extra["authentication.kubernetes.io/node-name"][0].orValue("")
    - name: isLease
      expression: request.resource.resource == "leases"
    # Untyped, so that fields which later versions of Kubernetes add are compared too.
    - name: new
      expression: dyn(object)
    - name: old
      expression: dyn(oldObject)
    - name: oldEntries
      expression: variables.old.?status.?loadBalancer.?ingress.orValue([])
    - name: newEntries
      expression: variables.new.?status.?loadBalancer.?ingress.orValue([]).filter(e, !(e in variables.oldEntries))
    - name: newAddresses
      expression: >-
        variables.newEntries.map(e, string(e.?ip.orValue("0.0.0.0")))
          .filter(ip, !variables.oldEntries.exists(e, e.?ip.orValue("") == ip))
    # CEL cannot order addresses, so they are compared as strings: "4" or "6", and then their bits.
    - name: nibbles
      expression: >-
        ["0000", "0001", "0010", "0011", "0100", "0101", "0110", "0111",
         "1000", "1001", "1010", "1011", "1100", "1101", "1110", "1111"]
    # First the new addresses, and then the ends of each range.
    - name: bits
      expression: >-
        ([variables.newAddresses] + {{ toJson $ends }}).map(list, list.map(ip, !ip.contains(":")
          ? "4" + ip.split(".").map(n, variables.nibbles[int(n) / 16] + variables.nibbles[int(n) % 16]).join()
          : "6" + [(ip.lowerAscii() + "::").split("::").map(half, half.split(":").filter(group, group != "")
                .map(group, ("0000" + group).substring(size(group))).join())]
              .map(halves, halves[0] + "{{ repeat 32 "0" }}".substring(size(halves[0] + halves[1])) + halves[1])[0]
              .split("").map(digit, variables.nibbles["0123456789abcdef".indexOf(digit)]).join()))
  validations:
    - expression: variables.node != ""
      reason: Forbidden
      message: a Fairlead agent writes only with a token that is bound to its pod
    - expression: >-
        [variables.new.metadata, variables.old.metadata].all(fields, fields.all(field,
          field == "managedFields" ||
          field in variables.new.metadata && field in variables.old.metadata &&
          variables.new.metadata[field] == variables.old.metadata[field]))
      reason: Forbidden
      message: a Fairlead agent may change no metadata of a Service or of its Lease
    - expression: '!variables.isLease || variables.new.?spec.?holderIdentity.orValue("") == variables.node'
      reason: Forbidden
      message: a Fairlead agent may name only its own node as the holder of its Lease
    - expression: >-
        variables.isLease ||
        variables.old.spec.?type.orValue("") == "LoadBalancer" &&
        variables.old.spec.?loadBalancerClass.orValue("") == {{ $values.class | default "" | toJson }}
      reason: Forbidden
      message: a Fairlead agent may write the status only of LoadBalancer Services of its class
    - expression: >-
        variables.isLease ||
        [variables.new.status, variables.old.status].all(fields, fields.all(field,
          field == "loadBalancer" ||
          field in variables.new.status && field in variables.old.status &&
          variables.new.status[field] == variables.old.status[field]))
      reason: Forbidden
      message: a Fairlead agent may change only the addresses in a Service's status
    - expression: >-
        variables.isLease || size(variables.newEntries) <= 2 && variables.newEntries.all(e,
          has(e.ip) && e.?ipMode.orValue("VIP") == "VIP" && e.all(field, field in ["ip", "ipMode"]))
      reason: Forbidden
      message: a Fairlead agent may add only two entries to a Service's status, each an ip with the ipMode VIP
    - expression: >-
        variables.isLease || variables.bits[0].all(ip, [
        {{- range $index, $length := $lengths }}{{ if $index }}, {{ end }}[{{ add1 $index }}, {{ add1 $length }}]{{ end -}}
        ].exists(range, size(ip) == size(variables.bits[range[0]][0]) &&
          variables.bits[range[0]][0].substring(0, range[1]) <= ip.substring(0, range[1]) &&
          ip.substring(0, range[1]) <= variables.bits[range[0]][1].substring(0, range[1])))
      reason: Forbidden
      message: a Fairlead agent may give a Service only addresses of the chart's pools
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{ toJson $metadata }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
