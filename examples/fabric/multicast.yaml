sends:
  - {pe: [1, 2], color: data, words: [7, 8]}
