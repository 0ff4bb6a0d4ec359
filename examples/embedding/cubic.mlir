// The slopes of x^3 - 2 x at four points. Try: xdsl-opt cubic.mlir -p poly-lower -t c
mlg_tensor.func {symbol = "slopes", parameters = ["x"]} do (%x: f32[4]) {
  %c = mlg_tensor.constant {elements = f32 "1 0 -2 0"} : f32[4]
  %y = "poly.evaluate"(%c, %x)
    : (!mlg_tensor.tensor<f32[4]>, !mlg_tensor.tensor<f32[4]>) -> !mlg_tensor.tensor<f32[4]>
  %total = mlg_tensor.reduce(%y) {kind = "sum", axes = [0]} : f32[]
  %slopes = mlg_tensor.grad(%total, %x) : f32[4]
  mlg_tensor.yield(%slopes)
}
