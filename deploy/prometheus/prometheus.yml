# For Compose and Kubernetes alike: in both, a role's name resolves to all of its containers.
global:
  scrape_interval: 5s  # A request for a sleeping model waits for the next scrape.
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: batchline
    dns_sd_configs:
      - {names: [gateway, coordinator, worker], type: A, port: 8002, refresh_interval: 10s}
    relabel_configs:
      - {source_labels: [__meta_dns_name], target_label: role}
