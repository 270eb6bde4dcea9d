# Prometheus alert rules for `kernelrank serve`, scraped as the job "kernelrank". See docs/production.md.
groups:
  - name: kernelrank
    rules:
      - alert: KernelrankDown
        expr: up{job="kernelrank"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, so new shapes get a fallback order."

      - alert: KernelrankNoModel
        expr: up{job="kernelrank"} == 1 unless on (job, instance) kernelrank_model_info
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} serves no model. Check the paths that it was given."

      - alert: KernelrankUnloadableFile
        expr: kernelrank_unloadable_files > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A new model or policy would not load on {{ $labels.instance }}. /v1/models says why."

      - alert: KernelrankRegistryUnreachable
        expr: kernelrank_alias_age_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.alias }} has not been confirmed for 10 minutes, so promotions do not arrive."

      - alert: KernelrankRefusals
        expr: |
          sum by (job, instance, route) (rate(kernelrank_requests_total{route!="other", status!="200"}[10m]))
            / sum by (job, instance, route) (rate(kernelrank_requests_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.route }} are refused."

      - alert: KernelrankSlowSorts
        expr: |
          histogram_quantile(0.99,
            sum by (job, instance, le) (rate(kernelrank_request_seconds_bucket{route="/v1/sort"}[10m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One sort in a hundred takes over 100 ms on {{ $labels.instance }}."

      - alert: KernelrankUnrankedOperation
        expr: increase(kernelrank_no_model_total[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: "Clients ask for an operation that no model ranks. The server's log names it."

      - alert: KernelrankUnreadableReports
        expr: kernelrank_unreadable_reports > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The stored reports cannot be read, so regret is not watched. Run `kernelrank traffic`."

      # These two look only at the models that are served now: a replaced model's figures stay for a day.
      - alert: KernelrankRegretHigh
        expr: kernelrank_production_regret_low > 0.05 and on (job, instance, model) kernelrank_model_info
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Live regret of {{ $labels.op }} is at least {{ $value | humanizePercentage }}. Run `kernelrank maintain`."

      - alert: KernelrankOutOfRange
        expr: kernelrank_production_out_of_range_ratio > 0.2 and on (job, instance, model) kernelrank_model_info
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the launches of {{ $labels.op }} are outside the training range."
