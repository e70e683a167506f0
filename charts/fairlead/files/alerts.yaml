groups:
  - name: fairlead
    rules:
      - alert: FairleadAgentDown
        expr: up{job="fairlead"} == 0 or fairlead_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.node }} is down or not ready.
          description: Traffic still flows, but the node follows no changes and starts no pods. Read the agent's log.
      - alert: FairleadAgentAbsent
        # A pod that never starts is no target, so it has no `up`. The second series is kube-state-metrics'.
        expr: absent(up{job="fairlead"}) or kube_daemonset_status_number_unavailable{daemonset="fairlead"} > 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: Some nodes have no running agent, or no agent is scraped.
          description: Look at the DaemonSet's pods and their Events, and at the PodMonitor's labels.
      - alert: FairleadPolicyFailsClosed
        expr: max(fairlead_policies_invalid) > 0 or max(fairlead_policy_pods_failed) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A network policy is invalid or too large, so traffic that it should allow may be denied.
          description: The policy's Events and `fairlead status` name the cause.
      - alert: FairleadApiServerSilent
        expr: fairlead_api_server_silence_seconds > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.node }} does not hear from the API server.
          description: The node serves the last state that it knew. Check the chart's apiServers.
      - alert: FairleadSyncFailing
        expr: increase(fairlead_sync_failures_total[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.node }} cannot write changes to the kernel.
          description: Some Services may be stale on this node. The agent's log names them.
      - alert: FairleadTableNearlyFull
        # The excluded maps evict or are arrays, so they are normally full.
        expr: fairlead_map_entries{map!~"pending_.*|affinity|fragments|parked|settings|generation|counters|drops"} / fairlead_map_capacity > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The table {{ $labels.map }} on {{ $labels.node }} is over 90% full.
          description: For a flow table, see if `fairlead status` names a client, or raise the chart's maxFlows.
      - alert: FairleadDroppingPackets
        expr: rate(fairlead_drops_total{reason=~"flow_table_full|no_source_port|no_source_address|missing_backend|rewrite_failed"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} drops packets that it should carry: {{ $labels.reason }}."
          description: Run `fairlead status` in the node's agent.
      - alert: FairleadPodNetworkFailing
        expr: increase(fairlead_cni_request_duration_seconds_count{command="ADD",result="error"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pods on {{ $labels.node }} do not get their network.
          description: The pods' Events hold the cause.
      - alert: FairleadNodeUnreachable
        # No `for`: the agent reports a fault only after ten seconds without an answer.
        expr: count by (peer, cause) (fairlead_peer_fault)
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes cannot reach the pods of {{ $labels.peer }}: {{ $labels.cause }}."
          description: "`fairlead status` on a node with the series fairlead_peer_fault names the tunnel's port or the MTU, and what to do."
      - alert: FairleadPoolFull
        expr: max(fairlead_load_balancer_pools_full) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A load-balancer pool has no free address, so new Services may stay pending.
          description: "`kubectl fairlead status` names the pool. Add addresses to the chart's loadBalancer.pools."
      - alert: FairleadBgpSessionDown
        expr: fairlead_bgp_sessions_down > 0
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has lost a BGP session, so that router sends it no load-balancer traffic."
          description: "`kubectl fairlead status` names the peer and the cause."
