{{/* `helm upgrade --reuse-values` leaves these values out, so each is read with its default. */}}
{{- define "fairlead.loadBalancer" -}}
{{- $values := deepCopy (.Values.loadBalancer | default dict) -}}
{{- $_ := set $values "bgp" ($values.bgp | default dict) -}}
{{- $_ = set $values "namespace" (.Values.leaseNamespace | default .Release.Namespace) -}}
{{- $_ = set $values "announce" ($values.announce | default (list (ternary "l2" "bgp" (empty $values.bgp.peers)))) -}}
{{- $isOn := or (not (empty $values.pools)) (not (empty $values.bgp.podCIDRs)) -}}
{{- $usesL2 := false -}}
{{- $usesBgp := not (empty $values.bgp.podCIDRs) -}}
{{- range $values.pools -}}
{{- $usesL2 = or $usesL2 (has "l2" (.announce | default $values.announce)) -}}
{{- $usesBgp = or $usesBgp (has "bgp" (.announce | default $values.announce)) -}}
{{- end -}}
{{- if and $usesBgp (not (and $values.bgp.asn $values.bgp.peers)) -}}
{{- fail "announcing by BGP needs loadBalancer.bgp.asn and loadBalancer.bgp.peers" -}}
{{- end -}}
{{- $secrets := list -}}
{{- range $values.bgp.peers -}}
{{- $secrets = append $secrets (.passwordSecret | default $values.bgp.passwordSecret | default "") -}}
{{- end -}}
{{- $_ = set $values "secrets" (ternary ($secrets | compact | uniq) list $usesBgp) -}}
{{- merge (dict "isOn" $isOn "usesL2" $usesL2 "usesBgp" $usesBgp) $values | toJson -}}
{{- end }}

{{/* The agent's flags, one on each line. */}}
{{- define "fairlead.loadBalancerFlags" -}}
{{- $values := include "fairlead.loadBalancer" . | fromJson -}}
{{- with .Values.leaseNamespace }}
--namespace={{ . }}
{{- end }}
{{- range $values.pools }}
--load-balancer-pool={{ .name }}={{ join "," .addresses }}
{{- with .announce }},announce={{ join "+" . }}{{ end }}
{{- if eq (toString .autoAssign) "false" }},auto-assign=false{{ end }}
{{- range .communities }},community={{ . }}{{ end }}
{{- end }}
{{- if $values.pools }}
--announce={{ join "," $values.announce }}
{{- with $values.class }}
--load-balancer-class={{ . }}
{{- end }}
{{- with $values.leaseDuration }}
--load-balancer-lease-duration={{ . }}
{{- end }}
{{- end }}
{{- if $values.usesBgp }}
{{- with $values.bgp }}
--bgp-asn={{ int64 .asn }}
{{- range .peers }}
--bgp-peer={{ int64 .asn }}@{{ ternary (printf "[%s]" .address) .address (contains ":" .address) }}:{{ .port | default 179 | int }}
{{- range $key, $value := .nodeSelector }},node={{ $key }}={{ $value }}{{ end }}
{{- with .passwordSecret | default $values.bgp.passwordSecret }},password-file=/etc/fairlead/bgp/{{ . }}{{ end }}
{{- end }}
{{- if .podCIDRs }}
--bgp-pod-cidrs
{{- end }}
{{- with .holdTime }}
--bgp-hold-time={{ . }}
{{- end }}
{{- with .restartTime }}
--bgp-restart-time={{ . }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
