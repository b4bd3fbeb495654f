sends:
  - {pe: [0, 1], color: down, words: [1, 2, 3]}
