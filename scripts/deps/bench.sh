apt_need dnsmasq-base dnsperf jq wrk
apt_server nginx nginx-light
go_tool smokescreen github.com/stripe/smokescreen@v0.1.0
