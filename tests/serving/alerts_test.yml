# For `promtool test rules`. The endpoint "ill" must raise each alert, and "well" none.
rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="kernelrank", instance="well"}', values: "1x60"}
      - {series: 'up{job="kernelrank", instance="ill"}', values: "1x60"}
      - {series: 'up{job="kernelrank", instance="empty"}', values: "1x60"}
      - {series: 'up{job="kernelrank", instance="down"}', values: "1x9 0x50"}
      - {series: 'up{job="other", instance="down"}', values: "0x60"}
      - {series: 'kernelrank_model_info{job="kernelrank", instance="well", model="new"}', values: "1x60"}
      - {series: 'kernelrank_model_info{job="kernelrank", instance="ill", model="old"}', values: "1x60"}
      - {series: 'kernelrank_model_info{job="kernelrank", instance="down", model="old"}', values: "1x9"}
      - {series: 'kernelrank_unloadable_files{instance="well"}', values: "0x40 1x2 0x17"}
      - {series: 'kernelrank_unloadable_files{instance="ill"}', values: "1x60"}
      - {series: 'kernelrank_unreadable_reports{instance="well"}', values: "0x60"}
      - {series: 'kernelrank_unreadable_reports{instance="ill"}', values: "1x60"}
      - {series: 'kernelrank_alias_age_seconds{instance="well", alias="models:/a@promoted"}', values: "2x60"}
      - {series: 'kernelrank_alias_age_seconds{instance="ill", alias="models:/a@promoted"}', values: "0+60x60"}
      - {series: 'kernelrank_no_model_total{instance="well"}', values: "3x60"}
      - {series: 'kernelrank_no_model_total{instance="ill"}', values: "0+1x60"}
      - {series: 'kernelrank_requests_total{instance="well", route="/v1/sort", status="200"}', values: "0+99x60"}
      - {series: 'kernelrank_requests_total{instance="well", route="/v1/sort", status="422"}', values: "0+1x60"}
      - {series: 'kernelrank_requests_total{instance="well", route="other", status="401"}', values: "0+9x60"}
      - {series: 'kernelrank_requests_total{instance="ill", route="/v1/sort", status="200"}', values: "0+9999x60"}
      - {series: 'kernelrank_requests_total{instance="ill", route="/v1/reports", status="200"}', values: "0+3x60"}
      - {series: 'kernelrank_requests_total{instance="ill", route="/v1/reports", status="503"}', values: "0+1x60"}
      - {series: 'kernelrank_request_seconds_bucket{instance="well", route="/v1/sort", le="0.1"}', values: "0+100x60"}
      - {series: 'kernelrank_request_seconds_bucket{instance="well", route="/v1/sort", le="1.0"}', values: "0+100x60"}
      - {series: 'kernelrank_request_seconds_bucket{instance="well", route="/v1/sort", le="+Inf"}', values: "0+100x60"}
      - {series: 'kernelrank_request_seconds_bucket{instance="ill", route="/v1/sort", le="0.1"}', values: "0+90x60"}
      - {series: 'kernelrank_request_seconds_bucket{instance="ill", route="/v1/sort", le="1.0"}', values: "0+100x60"}
      - {series: 'kernelrank_request_seconds_bucket{instance="ill", route="/v1/sort", le="+Inf"}', values: "0+100x60"}
      - {series: 'kernelrank_production_regret_low{job="kernelrank", instance="well", op="gemm", model="new"}', values: "0.01x60"}
      - {series: 'kernelrank_production_regret_low{job="kernelrank", instance="well", op="gemm", model="old"}', values: "0.25x60"}
      - {series: 'kernelrank_production_regret_low{job="kernelrank", instance="ill", op="gemm", model="old"}', values: "0.25x60"}
      - {series: 'kernelrank_production_out_of_range_ratio{job="kernelrank", instance="well", op="gemm", model="new"}', values: "0.1x60"}
      - {series: 'kernelrank_production_out_of_range_ratio{job="kernelrank", instance="well", op="gemm", model="old"}', values: "0.5x60"}
      - {series: 'kernelrank_production_out_of_range_ratio{job="kernelrank", instance="ill", op="gemm", model="old"}', values: "0.5x60"}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="KernelrankUnrankedOperation", instance="ill"}', value: 1}
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 43m
        exp_samples:
          - {labels: '{alertname="KernelrankDown", instance="down"}', value: 1}
          - {labels: '{alertname="KernelrankNoModel", instance="empty"}', value: 1}
          - {labels: '{alertname="KernelrankUnloadableFile", instance="ill"}', value: 1}
          - {labels: '{alertname="KernelrankRegistryUnreachable", instance="ill"}', value: 1}
          - {labels: '{alertname="KernelrankRefusals", instance="ill"}', value: 1}
          - {labels: '{alertname="KernelrankSlowSorts", instance="ill"}', value: 1}
          - {labels: '{alertname="KernelrankUnrankedOperation", instance="ill"}', value: 1}
          - {labels: '{alertname="KernelrankUnreadableReports", instance="ill"}', value: 1}
          - {labels: '{alertname="KernelrankRegretHigh", instance="ill"}', value: 1}
          - {labels: '{alertname="KernelrankOutOfRange", instance="ill"}', value: 1}
    alert_rule_test:
      - alertname: KernelrankRegretHigh
        eval_time: 43m
        exp_alerts:
          - exp_labels: {severity: warning, job: kernelrank, instance: ill, op: gemm, model: old}
            exp_annotations: {summary: "Live regret of gemm is at least 25%. Run `kernelrank maintain`."}
