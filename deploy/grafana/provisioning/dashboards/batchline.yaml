apiVersion: 1
providers:
  - name: Batchline
    type: file
    options: {path: /etc/grafana/dashboards}
