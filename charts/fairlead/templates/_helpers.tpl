{{- define "fairlead.selector" -}}
app.kubernetes.io/name: fairlead
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root context and an object's labels. They override commonLabels; the chart's own override both. */}}
{{- define "fairlead.labels" -}}
{{- $root := first . -}}
{{- $ours := include "fairlead.selector" $root | fromYaml -}}
{{- $_ := set $ours "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ = set $ours "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- $_ = set $ours "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_") -}}
{{- merge $ours (last . | default dict) ($root.Values.commonLabels | default dict) | toYaml -}}
{{- end }}

{{/* Takes the same. The name is fixed so that a second release fails: a cluster can run only one Fairlead. */}}
{{- define "fairlead.clusterMetadata" -}}
name: fairlead
labels:
  {{- include "fairlead.labels" . | nindent 2 }}
{{- end }}

{{- define "fairlead.metadata" -}}
{{ include "fairlead.clusterMetadata" . }}
namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{- define "fairlead.image" -}}
{{- with .Values.image -}}
{{- $version := ternary (printf "@%s" .digest) (printf ":%s" (.tag | default $.Chart.AppVersion)) (ne .digest "") -}}
image: {{ print .repository $version | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end -}}
{{- end }}

{{/* Takes the capabilities to add. Runs as root, which owns the node's directories. */}}
{{- define "fairlead.security" -}}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  runAsUser: 0
  readOnlyRootFilesystem: true
  # Kubernetes rejects `false` together with SYS_ADMIN.
  allowPrivilegeEscalation: {{ has "SYS_ADMIN" . }}
  seccompProfile:
    type: RuntimeDefault
  {{- if . }}
  # By default, AppArmor forbids writes under /sys/fs/bpf, and SELinux writes to the node's files.
  appArmorProfile:
    type: Unconfined
  seLinuxOptions:
    type: spc_t
  {{- end }}
  capabilities:
    drop: [ALL]
    {{- with . }}
    add: {{ toJson . }}
    {{- end }}
{{- end }}

{{/* The environment and host mounts of the agent and of `fairlead cleanup`. */}}
{{- define "fairlead.nodeAccess" -}}
env:
  - name: NODE_NAME
    valueFrom:
      fieldRef: {fieldPath: spec.nodeName}
  # The container's own /proc/sys is read-only.
  - name: FAIRLEAD_SYSCTL_DIR
    value: /host/proc/sys/net
  {{- with .Values.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
volumeMounts:
  # The same path as on the node, because the agent writes its socket's path into the CNI configuration.
  - {name: state, mountPath: /var/run/fairlead}
  - {name: bpffs, mountPath: /sys/fs/bpf}
  - {name: sysctls, mountPath: /host/proc/sys/net}
  # In proxy mode too, to remove the file that full mode left.
  - {name: cni-conf, mountPath: /etc/cni/net.d}
  # Held while the agent changes a legacy iptables table.
  - {name: xtables-lock, mountPath: /run/xtables.lock, readOnly: true}
  {{- if eq .Values.mode "full" }}
  - {name: pod-namespaces, mountPath: /var/run/netns, mountPropagation: HostToContainer}
  {{- end }}
  {{- if (include "fairlead.loadBalancer" . | fromJson).secrets }}
  - {name: bgp-passwords, mountPath: /etc/fairlead/bgp, readOnly: true}
  {{- end }}
  {{- with .Values.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* Takes the root context and `install` or `uninstall`. */}}
{{- define "fairlead.cniContainer" -}}
{{ include "fairlead.image" (first .) }}
command: [fairlead-cni, {{ last . }}, /host/cni/bin]
{{- /* Some distributions give the directory to another user. */}}
{{ include "fairlead.security" (list "DAC_OVERRIDE") }}
volumeMounts:
  - {name: cni-bin, mountPath: /host/cni/bin}
{{- end }}
