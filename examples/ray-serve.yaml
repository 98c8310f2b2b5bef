# Paceline on a Ray cluster, with as many replicas as the load needs. See docs/deploying.md.
#   serve run examples/ray-serve.yaml --address auto
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1 # before you listen wider, set PACELINE_API_KEY on the nodes
  port: 8000
logging_config:
  enable_access_log: false # Paceline logs each request itself

applications:
  - name: paceline
    import_path: paceline.cluster.serving:application
    route_prefix: /
    args: # the model, and any setting for each replica
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      threads: 4
      ttft: 1s
    deployments:
      - name: Replica
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 8 # keep it under the load at which one misses its targets
          upscale_delay_s: 10
          downscale_delay_s: 300
