sends:
  - {pe: [1, 0], color: data, words: [10, 11]}
  - {pe: [2, 0], color: data, words: [20, 21, <advance>], cycle: 20}
