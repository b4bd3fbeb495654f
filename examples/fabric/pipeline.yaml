sends:
  - {pe: [0, 3], color: data, words: [10, 20, 30]}
