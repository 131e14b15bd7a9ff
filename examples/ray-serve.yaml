# For `serve run` and `serve deploy`, or as the serveConfigV2 of a KubeRay RayService.
# Every node needs qrun with its ray extra, and the artifact at this path.
http_options:
  host: 127.0.0.1 # before you open it to other hosts, set QRUN_API_KEY on every node
  port: 8000
applications:
  - name: qrun
    import_path: qrun.fleet:build
    args:
      artifact: /models/my-model
      replicas: 1-4
      max_num_seqs: 64
    deployments:
      # This replaces the builder's autoscaling as a whole. Leave it out to keep that.
      - name: replica
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 16
          metrics_interval_s: 1
          look_back_period_s: 10
          upscale_delay_s: 5
          downscale_delay_s: 120
