{{- /* RBAC cannot tell one node's agent from another's, but a pod's token names its node. */ -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "fairlead.clusterMetadata" (list . dict) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes/status]
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [events]
  matchConditions:
    - name: is-an-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:fairlead"
  variables:
    - name: node
      expression: request.userInfo.?extra["authentication.kubernetes.io/node-name"][0].orValue("")
    - name: isEvent
      expression: request.resource.resource == "events"
    # Untyped, so that fields which later versions of Kubernetes add are compared too.
    - name: new
      expression: dyn(object)
    - name: old
      expression: dyn(oldObject)
    - name: newAnnotations
      expression: variables.new.metadata.?annotations.orValue({})
    - name: oldAnnotations
      expression: variables.old.metadata.?annotations.orValue({})
    - name: newConditions
      expression: variables.new.status.?conditions.orValue([])
    - name: oldConditions
      expression: variables.old.status.?conditions.orValue([])
  validations:
    - expression: variables.node != ""
      reason: Forbidden
      message: a Fairlead agent writes only with a token that is bound to its pod
    - expression: variables.isEvent || request.name == variables.node
      reason: Forbidden
      message: a Fairlead agent may change only its own Node
    # The API server resets the spec in a write to the status, but keeps labels and the like.
    {{- range $part, $free := dict "metadata" (list "managedFields" "annotations") "status" (list "conditions") }}
    - expression: >-
        variables.isEvent ||
        [variables.new.{{ $part }}, variables.old.{{ $part }}].all(fields, fields.all(field,
          field in {{ toJson $free }} ||
          field in variables.new.{{ $part }} && field in variables.old.{{ $part }} &&
          variables.new.{{ $part }}[field] == variables.old.{{ $part }}[field]))
      reason: Forbidden
      message: a Fairlead agent may change only the NetworkUnavailable condition, and no other {{ $part }} of its Node
    {{- end }}
    - expression: >-
        variables.isEvent ||
        [variables.newAnnotations, variables.oldAnnotations].all(given, given.all(name,
          name == "fairlead.io/wireguard-key" ||
          name in variables.newAnnotations && name in variables.oldAnnotations &&
          variables.newAnnotations[name] == variables.oldAnnotations[name]))
      reason: Forbidden
      message: a Fairlead agent may change only its WireGuard key, and no other metadata of its Node
    - expression: >-
        variables.isEvent ||
        variables.newConditions.filter(c, c.type != "NetworkUnavailable") ==
        variables.oldConditions.filter(c, c.type != "NetworkUnavailable")
      reason: Forbidden
      message: a Fairlead agent may change only the NetworkUnavailable condition, and no other condition of its Node
    - expression: >-
        variables.isEvent || variables.newConditions == variables.oldConditions ||
        variables.newConditions.filter(c, c.type == "NetworkUnavailable").map(c, c.status) == ["False"]
      reason: Forbidden
      message: a Fairlead agent may set NetworkUnavailable only to False
    - expression: >-
        !variables.isEvent ||
        variables.new.source.?component.orValue("") == "fairlead" &&
        variables.new.source.?host.orValue("") == variables.node &&
        variables.new.?reportingComponent.orValue("") in ["", "fairlead"] &&
        variables.new.?reportingInstance.orValue("") in ["", variables.node]
      reason: Forbidden
      message: a Fairlead agent's Events must name fairlead and its own node as their source
    - expression: >-
        !variables.isEvent ||
        variables.new.involvedObject.?kind.orValue("") != "Node" ||
        variables.new.involvedObject.?name.orValue("") == variables.node
      reason: Forbidden
      message: a Fairlead agent may write Events about no Node but its own
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "fairlead.clusterMetadata" (list . dict) | nindent 2 }}
spec:
  policyName: fairlead
  validationActions: [Deny]
