"""The process that Nomad launches: go-plugin's handshake and the gRPC services."""
