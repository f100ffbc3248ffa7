# The example: Triton serves model_repository/, the validator checks and quarantines, Prometheus and Grafana alert.
#
#   (umask 077; set -C; printf 'REPOSITORY_OWNER=%s\nGRAFANA_PASSWORD=%s\nTRITON_ADMIN_KEY=%s\n' \
#     "$(id -u):$(id -g)" "$(openssl rand -hex 16)" "$(openssl rand -hex 32)" > .env)
#   docker compose up --build --detach
#
# TRITON_RELEASE picks 26.07 or 24.10. docs/deployment.md has the other variables.
name: triton-validator

x-triton-image: &triton-image nvcr.io/nvidia/tritonserver:${TRITON_RELEASE:-26.07}-py3
x-owner: &owner ${REPOSITORY_OWNER:-1000:1000}
# The same GPU for all, since a plan runs only on the GPU type that built it.
x-gpu: &gpu
  resources:
    reservations:
      devices:
        - driver: nvidia
          device_ids: ["${GPU:-0}"]
          capabilities: [gpu]

services:
  # Plans do not travel between TensorRT versions, so they are built here, by the Triton image's own TensorRT.
  engines:
    build:
      context: .
      dockerfile: docker/engines.Dockerfile
      args:
        TRITON_IMAGE: *triton-image
    user: *owner
    volumes:
      - ./model_repository:/models
    network_mode: none
    deploy: *gpu

  triton:
    image: *triton-image
    command:
      - tritonserver
      - --model-repository=/models
      # Lets the validator load the models, and reload one that it has capped.
      - --model-control-mode=explicit
      # For `capture`. Nothing is traced until it asks.
      - --trace-config=triton,file=/traces/trace.json
      # A load can run code, and a trace holds clients' data. Every user of this host and every container of this
      # project reaches the ports.
      - --grpc-restricted-protocol=model-repository,trace:admin=${TRITON_ADMIN_KEY:?put a random one in .env}
      - --http-restricted-api=model-repository,trace:admin=${TRITON_ADMIN_KEY:?put a random one in .env}
      # Otherwise `--load` and an unload turn the whole server's readiness off, and a failed load leaves it off.
      - --strict-readiness=false
    volumes:
      - ./model_repository:/models:ro
      - traces:/traces
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
    # A split passes every tensor through here, and Docker's default is 64 MB. Only what is used takes memory.
    shm_size: 4gb
    ulimits:
      memlock: -1
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8000/v2/health/live"]
      interval: 5s
      start_period: 5m
    depends_on:
      engines:
        condition: service_completed_successfully
    restart: unless-stopped
    deploy: *gpu

  # Its health check comes with the image.
  validator:
    build:
      context: .
      dockerfile: docker/Dockerfile
      target: ${VALIDATOR_TARGET:-cuda}
      args:
        PYTHON_VERSION: ${VALIDATOR_PYTHON:-3.12}
    # The alerts' commands name it.
    container_name: triton-validator
    command: [serve, --load]
    # Variables and not flags, so that a command run by `exec` has them too.
    environment:
      TRITON_VALIDATOR_TRITON: triton:8001
      TRITON_VALIDATOR_REPOSITORY: /models
      TRITON_VALIDATOR_HEADERS_ADMIN: ${TRITON_ADMIN_KEY:?put a random one in .env}
    user: *owner
    volumes:
      - ./model_repository:/models
      - state:/var/lib/triton-validator
      - traces:/traces
    ports:
      - 127.0.0.1:8003:8003
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    depends_on:
      triton:
        condition: service_healthy
    restart: unless-stopped
    deploy: *gpu

  # Waits for nothing, so that it can report a validator that never came up.
  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
    volumes:
      - ./docker/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:9090:9090
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 5s
      start_period: 1m
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose one and put it in .env, as the top of compose.yaml shows}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/triton-validator.json
    volumes:
      - ./docker/grafana/provisioning/alerting:/etc/grafana/provisioning/alerting:ro
      - ./docker/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./docker/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./docker/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports:
      - 127.0.0.1:3000:3000
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 5s
      start_period: 2m
    depends_on:
      prometheus:
        condition: service_healthy
    restart: unless-stopped

volumes:
  state:
  # In memory, so that no trace reaches a disk. With no sticky bit, the validator can delete what Triton's user wrote.
  traces:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=1g,mode=0777"}
  prometheus:
  grafana:
