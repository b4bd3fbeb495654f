# Three ranks whose sum depends on the order in float32, but not here.
frames:
  - operation:
      inputs:
        - [1.0e8, 0.1, -0]
        - [1, 0.2, -0]
        - [-1.0e8, 0.3, -0]
