# Replaces PostgreSQL with a Citus coordinator and two nodes. See docs/citus.md.
# docker compose --file docker-compose.yml --file docker-compose.citus.yml up --build --detach

x-citus-image: &citus-image citusdata/citus:15.0.0

# A rebalance copies shards by logical replication. Each session on the coordinator connects to every node.
x-citus-command: &citus-command
  - postgres
  - --log_error_verbosity=terse
  - --log_min_error_statement=panic
  - --wal_level=logical
  - --max_connections=200

# The servers authenticate to each other with PGPASSWORD.
x-citus-environment: &citus-environment
  POSTGRES_USER: turnkeep
  POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
  PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}

x-node: &node
  image: *citus-image
  command: *citus-command
  environment: *citus-environment
  shm_size: 256mb
  restart: unless-stopped
  healthcheck:
    test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=turnkeep]
    interval: 5s
    timeout: 5s
    retries: 5
    start_period: 30s

services:
  postgres:
    image: *citus-image
    command: *citus-command
    environment: *citus-environment

  node-1:
    <<: *node
    volumes:
      - node-1:/var/lib/postgresql

  node-2:
    <<: *node
    volumes:
      - node-2:/var/lib/postgresql

  # Each statement has no effect when it is repeated.
  register-nodes:
    image: *citus-image
    environment: *citus-environment
    command:
      - psql
      - postgresql://turnkeep@postgres:5432/turnkeep
      - --set=ON_ERROR_STOP=1
      - --command=CREATE EXTENSION IF NOT EXISTS citus
      - --command=SELECT citus_set_coordinator_host('postgres', 5432)
      - --command=SELECT citus_add_node('node-1', 5432)
      - --command=SELECT citus_add_node('node-2', 5432)
    depends_on:
      postgres: &healthy
        condition: service_healthy
      node-1: *healthy
      node-2: *healthy

  migrate:
    command: [sh, -c, turnkeep migrate && turnkeep distribute]
    depends_on:
      register-nodes:
        condition: service_completed_successfully

volumes:
  node-1:
  node-2:
