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
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 1450m
        exp_samples: [{labels: "{}", value: 7}]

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
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 60m
        exp_samples: []
