"""Several devices and hosts: sharding rules, the placement of weights, and the hosts' channel."""
