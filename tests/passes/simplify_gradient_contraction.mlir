// RUN: mlgraph opt %s -p mlg-simplify | filecheck %s

builtin.module {
  // One product sums the finite slopes. The other counts those that are not, where the gradient is not 0.
  // CHECK-NOT:     fn = "chain"
  // CHECK-COUNT-2: mlg_tensor.contract
  // CHECK-NOT:     reduce
  // CHECK:         fn = "where"
  mlg_tensor.func {symbol = "main"} do (%g: f32[20, 1, 10], %x: f32[20, 30, 1]) {
    %gradients = mlg_tensor.broadcast(%g) : f32[20, 30, 10]
    %slopes = mlg_tensor.broadcast(%x) : f32[20, 30, 10]
    %terms = mlg_tensor.map(%gradients, %slopes) {fn = "chain"} : f32[20, 30, 10]
    %sum = mlg_tensor.reduce(%terms) {kind = "sum", axes = [0]} : f32[30, 10]
    mlg_tensor.yield(%sum)
  }
}
