# Adds the validator to a Compose project that already runs Triton. It alerts and changes nothing.
#
#   docker build --file docker/Dockerfile --target cpu --tag triton-validator:cpu .     # in this checkout
#   MODEL_REPOSITORY=./models docker compose -f compose.yaml -f PATH/TO/compose.overlay.yaml up --detach     # in yours
#
# To let it act, remove `--dry-run` and the repository's `read_only`, and set REPOSITORY_OWNER to its UID:GID.
# For a split, also give your Triton `shm_size: 4gb`: tensors pass through /dev/shm, and Docker's default is 64 MB.
# For `capture`, give it the volume `validator-traces:/traces` and `--trace-config=triton,file=/traces/trace.json`.
services:
  validator:
    image: triton-validator:cpu
    pull_policy: never
    # The alerts' commands name it: `docker compose` finds this service only when it is given both files.
    container_name: triton-validator
    command: [serve, --dry-run]
    # Variables and not flags, so that a command run by `exec` has them too.
    environment:
      TRITON_VALIDATOR_TRITON: ${TRITON_ADDRESS:-triton:8001}
      TRITON_VALIDATOR_REPOSITORY: /models
      # For a Triton whose load API needs a key, as docs/deployment.md shows.
      TRITON_VALIDATOR_HEADERS_ADMIN: ${TRITON_ADMIN_KEY:-}
    user: ${REPOSITORY_OWNER:-1000:1000}
    volumes:
      - type: bind
        source: ${MODEL_REPOSITORY:?set it to the folder that Triton serves}
        target: /models
        read_only: true
      - validator-state:/var/lib/triton-validator
      - validator-traces:/traces
    ports:
      - 127.0.0.1:8003:8003
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    restart: unless-stopped

volumes:
  validator-state:
  validator-traces:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=1g,mode=0777"}
