{{- /* The right to use `kubectl fairlead`. It is bound to nobody. */ -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fairlead-viewer
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "fairlead.labels" (list . dict) | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, get]
  # A WebSocket starts with a GET.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # No such resource exists. The policy below knows the Role's holders by this right.
  - apiGroups: [fairlead.io]
    resources: [agents]
    verbs: [query]
---
{{- /* RBAC cannot limit `exec` by label or by command, and the agent's container owns its node. */}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: fairlead-viewer
  labels:
    {{- include "fairlead.labels" (list . dict) | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CONNECT]
        resources: [pods/exec]
  matchConditions:
    - name: in-fairleads-namespace
      expression: request.namespace == "{{ .Release.Namespace }}"
    # Whoever may create pods here owns the nodes already.
    - name: is-only-a-viewer
      expression: >-
        authorizer.group("fairlead.io").resource("agents").namespace("{{ .Release.Namespace }}").check("query").allowed() &&
        !authorizer.group("").resource("pods").namespace("{{ .Release.Namespace }}").check("create").allowed()
  variables:
    - name: command
      expression: dyn(object).?command.orValue([])
    - name: line
      expression: variables.command.join("\n")
  validations:
    - expression: request.name.matches("^fairlead-[a-z0-9]{5}$") && dyn(object).?container.orValue("") in ["", "agent"]
      reason: Forbidden
      message: the Role fairlead-viewer allows exec only in Fairlead's agents
    # `doctor`, `bugreport` and `policy test` have flags that read files, write them or send the agent's token.
    - expression: >-
        size(variables.command) >= 2 && variables.command[0] == "fairlead" &&
        !variables.command.exists(word, word.startsWith("--state-dir") || word.startsWith("--bpffs")) &&
        (variables.command[1] in ["query", "status", "explain", "monitor", "flows", "service", "svc", "pod", "conntrack", "ct", "prog", "map"] ||
         variables.line.matches("^fairlead\npolicy\n(list|ls|suggest)(\n|$)") ||
         variables.line.matches("^fairlead\ndoctor(\n-o\n(table|wide|json|yaml))?$") ||
         variables.command == ["fairlead", "bugreport", "--file", "-"])
      reason: Forbidden
      message: the Role fairlead-viewer allows only the fairlead commands that change nothing
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: fairlead-viewer
  labels:
    {{- include "fairlead.labels" (list . dict) | nindent 4 }}
spec:
  policyName: fairlead-viewer
  validationActions: [Deny]
