# One tree in which three kinds of hardware add. The bits are the same as with any one of them.
switches:
  root:
    children: [wafer, array]
    backend: numpy
  wafer:
    children: [0, 1]
    backend: fabric
  array:
    children: [2, 3]
    backend: aie
