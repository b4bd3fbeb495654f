# A root over two leaves of two ranks, on raw Ethernet.
# docker-compose.yml is `prism up services/two-level.yaml --compose`.
tree: 2x2
link: ethernet
