# The sums that the dashboard shows. They are few, so they are also the series to keep for years or
# to federate. Each is in GPUs, where a MIG instance or a share counts as its part of a card. The
# inner `max` keeps a node that is scraped twice from counting twice, and `label_replace` counts the
# runs of a periodic or dispatched job under their parent.
groups:
  - name: nomad-gpu-sums
    rules:
      - record: namespace_job_model:nomad_gpu_held_gpus:sum
        expr: >-
          sum by (namespace, job_id, model) (label_replace(
            max by (namespace, job_id, model, alloc_id, uuid) (nomad_gpu_allocation_gpus),
            "job_id", "$1", "job_id", "(.+?)/(?:periodic|dispatch)-.+"
          ))

      # The part of what is held for which the use is known. Compare the next rule with this one.
      - record: namespace_job_model:nomad_gpu_measured_gpus:sum
        expr: >-
          sum by (namespace, job_id, model) (label_replace(
            max by (namespace, job_id, model, alloc_id, uuid) (
              nomad_gpu_allocation_gpus and nomad_gpu_allocation_used_gpus
            ),
            "job_id", "$1", "job_id", "(.+?)/(?:periodic|dispatch)-.+"
          ))

      - record: namespace_job_model:nomad_gpu_used_gpus:sum
        expr: >-
          sum by (namespace, job_id, model) (label_replace(
            max by (namespace, job_id, model, alloc_id, uuid) (nomad_gpu_allocation_used_gpus),
            "job_id", "$1", "job_id", "(.+?)/(?:periodic|dispatch)-.+"
          ))

      - record: namespace_job_model:nomad_gpu_idle_gpus:sum
        expr: >-
          sum by (namespace, job_id, model) (label_replace(
            max by (namespace, job_id, model, alloc_id, uuid) (
              nomad_gpu_allocation_gpus
              and nomad_gpu_allocation_idle_seconds > 0
              and nomad_gpu_allocation_idle_seconds >= on (job, instance) group_left nomad_gpu_idle_after_seconds
            ),
            "job_id", "$1", "job_id", "(.+?)/(?:periodic|dispatch)-.+"
          ))

      # The time for which each sample of these rules stands, which turns their sum into GPU-seconds.
      # The dashboard measures that from the next rule's samples, and uses this while they are few.
      - record: rules:nomad_gpu_evaluation_interval:seconds
        expr: time() - max(timestamp(model:nomad_gpu_cards:count offset 1ms))

      - record: model:nomad_gpu_cards:count
        expr: count by (model) (max by (model, gpu_uuid) (nomad_gpu_healthy))

      # What is in service and not held. Nothing is known to be free on a node that cannot see
      # its allocations.
      - record: model:nomad_gpu_free_gpus:sum
        expr: >-
          round(sum by (model) (
            max by (model, uuid) (
              nomad_gpu_device_gpus * nomad_gpu_device_in_service
              and on (job, instance) nomad_gpu_api_usable == 1
            )
            - max by (model, uuid) (nomad_gpu_device_in_service) * (
              sum by (model, uuid) (max by (model, uuid, alloc_id) (nomad_gpu_allocation_gpus))
              or 0 * max by (model, uuid) (nomad_gpu_device_gpus)
            )
          ), 0.000000001)
