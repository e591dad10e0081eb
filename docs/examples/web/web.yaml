name: web
kind: service
replicas: 3
command: [python3, web.py]
files: [web.py]
env: {VERSION: 1}
ports: {http: {publish: 8080}}
health: {http: /healthz, port: http}
update: {order: start-first, timeout: 2m, on_failure: rollback}
