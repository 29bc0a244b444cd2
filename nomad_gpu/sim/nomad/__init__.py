"""A throwaway Nomad cluster on loopback, for the demo and the tests."""
