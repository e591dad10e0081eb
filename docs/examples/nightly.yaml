# A pipeline that runs every night. First store its secret: raftctl secret put db-password -
name: dump
schedule: "30 2 * * *"
timezone: Europe/Berlin
overlap: skip
command: pg_dump --host db.internal --username backup --file /srv/backups/shop.sql shop
secrets: {PGPASSWORD: db-password}
constraints: {backups: yes}
retries: 2
timeout: 1h
---
name: compress
after: [dump]
command: zstd --force --rm /srv/backups/shop.sql -o "/srv/backups/shop-$(date +%F).sql.zst"
constraints: {backups: yes}
resources: {cpu: 1, memory: 512MiB}
