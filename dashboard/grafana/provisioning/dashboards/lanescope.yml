apiVersion: 1
providers:
  - name: lanescope
    type: file
    options:
      path: /var/lib/grafana/dashboards  # Where grafana/dashboards is mounted or copied.
