# Two nodes on one machine, each with a trainer. docs/deploying.md has the commands.
name: tensorferry

x-daemon: &daemon
  image: tensorferry
  read_only: true
  cap_drop: [ALL]
  restart: unless-stopped
  stop_grace_period: 30s
  secrets: [token]
  environment:
    FERRY_LISTEN: 0.0.0.0:7070
    FERRY_JOIN: node0:7070
    FERRY_TOKEN_FILE: /run/secrets/token  # It also keys the encryption between the nodes.
    FERRY_METRICS: 0.0.0.0:7071
    FERRY_STATE_DIR: /var/lib/ferry

# A trainer needs its node's socket folder, and no network.
x-trainer: &trainer
  image: tensorferry-trainer
  profiles: [check]
  network_mode: none

services:
  node0:
    <<: *daemon
    command: [ferryd, --node_name=node0, --advertise=node0]
    volumes: [socket0:/run/ferry, state0:/var/lib/ferry]
  node1:
    <<: *daemon
    command: [ferryd, --node_name=node1, --advertise=node1]
    volumes: [socket1:/run/ferry, state1:/var/lib/ferry]
  trainer0:
    <<: *trainer
    environment: {RANK: "0", WORLD_SIZE: "2"}
    volumes: [socket0:/run/ferry]
    depends_on: {node0: {condition: service_healthy}}
  trainer1:
    <<: *trainer
    environment: {RANK: "1", WORLD_SIZE: "2"}
    volumes: [socket1:/run/ferry]
    depends_on: {node1: {condition: service_healthy}}

secrets:
  token: {file: token}

volumes:
  socket0:
  socket1:
  state0:
  state1:
