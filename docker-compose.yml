# Written by `prism up --compose`. Start it with `docker compose up --build`. The manager's log
# gives the dashboard's address, with a token that is made at the first start.
x-member: &member
  image: prism-collective
  pull_policy: never
  restart: unless-stopped
  stop_grace_period: 2s
  read_only: true
  cap_drop: [ALL]
  cap_add: [NET_RAW]
  security_opt:
  - "no-new-privileges:true"
  volumes:
  - "token:/run/prism:ro"
  environment:
    PRISM_MANAGER: "http://manager:8080"
    PRISM_TOKEN_FILE: /run/prism/token
    PRISM_CLUSTER: |
      link: ethernet
      switches:
        root:
          children: [leaf0, leaf1]
        leaf0:
          children: [0, 1]
        leaf1:
          children: [2, 3]
services:
  manager:
    <<: *member
    command:
    - prism
    - manager
    - --listen
    - "0.0.0.0:8080"
    healthcheck:
      test: [CMD, python, -IS, /opt/prism/healthcheck.py, /health]
      interval: 3s
      retries: 10
    ports:
    - "127.0.0.1:8080:8080"
    volumes:
    - "token:/run/prism"
    build:
      context: .
      dockerfile: services/Dockerfile
      args:
        BASE_IMAGE: "${PRISM_BASE_IMAGE:-python:3.15-slim}"
  root:
    <<: *member
    command: [prism, switch, root]
    healthcheck:
      test: [CMD, python, -IS, /opt/prism/healthcheck.py, /health/root]
      interval: 3s
      retries: 10
  leaf0:
    <<: *member
    command: [prism, switch, leaf0]
    healthcheck:
      test: [CMD, python, -IS, /opt/prism/healthcheck.py, /health/leaf0]
      interval: 3s
      retries: 10
  leaf1:
    <<: *member
    command: [prism, switch, leaf1]
    healthcheck:
      test: [CMD, python, -IS, /opt/prism/healthcheck.py, /health/leaf1]
      interval: 3s
      retries: 10
  rank0:
    <<: *member
    command: [python, /opt/prism/workload.py, '0']
    healthcheck:
      test: [CMD, python, -IS, /opt/prism/healthcheck.py, /health/rank0]
      interval: 3s
      retries: 10
  rank1:
    <<: *member
    command: [python, /opt/prism/workload.py, '1']
    healthcheck:
      test: [CMD, python, -IS, /opt/prism/healthcheck.py, /health/rank1]
      interval: 3s
      retries: 10
  rank2:
    <<: *member
    command: [python, /opt/prism/workload.py, '2']
    healthcheck:
      test: [CMD, python, -IS, /opt/prism/healthcheck.py, /health/rank2]
      interval: 3s
      retries: 10
  rank3:
    <<: *member
    command: [python, /opt/prism/workload.py, '3']
    healthcheck:
      test: [CMD, python, -IS, /opt/prism/healthcheck.py, /health/rank3]
      interval: 3s
      retries: 10
networks:
  default:
    driver_opts: {com.docker.network.driver.mtu: '9000'}
volumes:
  token: {}
