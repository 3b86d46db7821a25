# promtool checks the alert rules.
command -v promtool >/dev/null || apt_server prometheus prometheus
