# Settings come from .env: see .env.example and docs/deployment.md.
name: conformative

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server: &server
  <<: *confined
  image: conformative:local
  build: { context: ., target: server }
  pull_policy: build
  ports: ["${BIND:-127.0.0.1}:${PORT:-8000}:8000"]
  volumes:
    - weights:/home/vllm/.cache/huggingface
    - compiled:/home/vllm/.cache/vllm
  shm_size: 16gb
  init: true
  restart: unless-stopped
  stop_grace_period: 150s # Running requests get 120 s.

x-evaluate: &evaluate
  <<: *confined
  profiles: [evaluate]
  image: conformative-evaluate:local
  build: { context: ., target: evaluate }
  pull_policy: build
  entrypoint: [conformative, run, "--url=http://server:8000", --wait=3600]
  command: [demo, "--arms=instruct,conformative", --out=runs/demo]
  environment: [HF_TOKEN, VLLM_API_KEY]
  user: "${USER_ID:-1000}:0"
  working_dir: /project
  volumes:
    - .:/project
    - embedders:/home/vllm/.cache/huggingface
  init: true

services:
  server:
    <<: *server
    command: >-
      ${INSTRUCT:-HuggingFaceTB/SmolLM2-135M-Instruct} ${BASE:+--base=${BASE}} --allow-no-key
      --${PARALLELISM:-data}-parallel-size=${GPU_COUNT:-1} ${SERVE_FLAGS:-}
    environment:
      - HF_TOKEN
      - VLLM_ENABLE_CUDA_COMPATIBILITY
      # With BIND set, a missing key arrives as an empty one, which the server refuses.
      - &key VLLM_API_KEY${BIND:+=${VLLM_API_KEY:-}}
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: "${GPU_COUNT:-1}", capabilities: [gpu] }

  cpu:
    <<: *server
    profiles: [cpu]
    command: >-
      ${INSTRUCT:-HuggingFaceTB/SmolLM2-135M-Instruct} ${BASE:+--base=${BASE}} --allow-no-key
      ${SERVE_FLAGS:-}
    environment: [HF_TOKEN, *key, CONFORMATIVE_DEVICE=cpu]
    networks:
      default: { aliases: [server] }

  evaluate:
    <<: *evaluate
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["${EVALUATE_GPU:-0}"], capabilities: [gpu] }

  # Docker refuses to start a service whose GPU is missing.
  evaluate-cpu:
    <<: *evaluate
    profiles: [evaluate-cpu]

  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    configs:
      - { source: key, target: /etc/prometheus/key }
    volumes:
      - ./deploy/monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

  grafana:
    <<: *confined
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    depends_on: [prometheus]
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    environment:
      # Read-only, with no account and so no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
      # No calls to Grafana's own hosts.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
    volumes:
      - ./deploy/monitoring/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./deploy/monitoring/dashboard.json:/etc/grafana/dashboard.json:ro
    restart: unless-stopped

configs:
  key:
    content: ${VLLM_API_KEY:-none}

volumes:
  weights:
  compiled:
  embedders:
  metrics:
