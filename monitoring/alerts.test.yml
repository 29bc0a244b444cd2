rule_files: [alerts.yml]

tests:
  - name: every alert fires
    interval: 1m
    input_series:
      - {series: 'nomad_gpu_fault{instance="a"}', values: 1x1500}
      - {series: 'nomad_gpu_driver_up{instance="a"}', values: 0x1500}
      - {series: 'nomad_gpu_build_info{job="gpu", instance="a"}', values: 1x1400}
      - {series: 'up{job="gpu", instance="a"}', values: 1x1400 0x100}
      - {series: 'nomad_gpu_api_usable{instance="a"}', values: 0x1500}
      - {series: 'nomad_gpu_evictions_total{cause="fault"}', values: 0x1445 1x55}
      - {series: 'nomad_gpu_allocation_memory_used_bytes{alloc_id="x"}', values: 11x1500}
      - {series: 'nomad_gpu_allocation_memory_budget_bytes{alloc_id="x"}', values: 10x1500}
      - {series: 'nomad_gpu_cordoned{instance="a"}', values: 1x1500}
      - {series: 'nomad_gpu_allocation_idle_seconds{instance="a", alloc_id="x"}', values: 0+60x1500}
      - {series: 'nomad_gpu_idle_after_seconds{instance="a"}', values: 1800x1500}
      - {series: 'nomad_gpu_layout_failed{instance="a"}', values: 1x1500}
      - {series: 'nomad_gpu_waiting_seconds{job_id="train"}', values: 0+60x1500}
      - {series: 'nomad_gpu_throttled_seconds_total{cause="heat"}', values: 0+10x1500}
      - {series: 'nomad_gpu_throttled_seconds_total{cause="power"}', values: 0+40x1500}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 1450m
        exp_samples: [{labels: "{}", value: 12}]

  - name: a layout that failed and was undone alerts for a quarter of an hour
    interval: 1m
    input_series:
      - {series: 'nomad_gpu_layout_failed{instance="a"}', values: 0x60}
      - {series: 'nomad_gpu_layout_failure_timestamp_seconds{instance="a"}', values: 0x60}
    promql_expr_test:
      - expr: count(ALERTS{alertname="NomadGpuLayoutFailed", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: "{}", value: 1}]
      - expr: ALERTS
        eval_time: 20m
        exp_samples: []

  - name: a healthy node under maintenance raises none
    interval: 1m
    input_series:
      - {series: 'nomad_gpu_driver_up{instance="a"}', values: 1x60}
      - {series: 'nomad_gpu_build_info{job="gpu", instance="a"}', values: 1x60}
      - {series: 'up{job="gpu", instance="a"}', values: 1x60}
      - {series: 'up{job="web", instance="b"}', values: 0x60}
      - {series: 'nomad_gpu_api_usable{instance="a"}', values: 1x60}
      - {series: 'nomad_gpu_evictions_total{cause="drain"}', values: 0+1x60}
      - {series: 'nomad_gpu_allocation_memory_used_bytes{alloc_id="x"}', values: 10x60}
      - {series: 'nomad_gpu_allocation_memory_budget_bytes{alloc_id="x"}', values: 10x60}
      - {series: 'nomad_gpu_cordoned{instance="a"}', values: 1x60}
      - {series: 'nomad_gpu_allocation_idle_seconds{instance="a", alloc_id="x"}', values: 1700x60}
      - {series: 'nomad_gpu_idle_after_seconds{instance="a"}', values: 1800x60}
      - {series: 'nomad_gpu_layout_failed{instance="a"}', values: 0x60}
      - {series: 'nomad_gpu_waiting_seconds{job_id="train"}', values: 600x60}
      - {series: 'nomad_gpu_throttled_seconds_total{cause="heat"}', values: 500x60}
      - {series: 'nomad_gpu_throttled_seconds_total{cause="power"}', values: 0+10x60}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 60m
        exp_samples: []

  - name: a summary has the node's latest name, even once it is down, or else its address
    interval: 1m
    input_series:
      - {series: 'nomad_gpu_driver_up{instance="a:9835"}', values: 0x19 stale}
      - {series: 'nomad_gpu_node_info{instance="a:9835", nomad_node="before"}', values: _x8 1 1 stale}
      - {series: 'nomad_gpu_node_info{instance="a:9835", nomad_node="{{ \"x\" }}"}', values: _x10 1x9 stale}
      - {series: 'nomad_gpu_build_info{job="gpu", instance="a:9835"}', values: 1x19 stale}
      - {series: 'up{job="gpu", instance="a:9835"}', values: 1x19 0x60}
    alert_rule_test:
      - alertname: NomadGpuDriverDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a:9835"}
            exp_annotations:
              summary: The driver on a:9835 does not answer for every GPU
              description: Run `nomad-gpu doctor` there.
      - alertname: NomadGpuDriverDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a:9835"}
            exp_annotations:
              summary: The driver on {{ "x" }} does not answer for every GPU
              description: Run `nomad-gpu doctor` there.
      - alertname: NomadGpuPluginDown
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: critical, job: gpu, instance: "a:9835"}
            exp_annotations:
              summary: nomad-gpu on {{ "x" }} cannot be scraped
              description: Run `nomad-gpu doctor` there.
