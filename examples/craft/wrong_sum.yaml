# A switch that gets the last bit of one sum wrong.
frames:
  - operation:
      tree: 2
      elements: 800
      edits:
        - {select: result, nth: 2, flip: {element: 7, bit: 0}}
