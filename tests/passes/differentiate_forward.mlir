// RUN: mlgraph opt %s -p mlg-differentiate,mlg-remove-dead-code | filecheck %s

builtin.module {
  // One loop carries the value and its tangent, and saves nothing. The result is taken from it too.
  // CHECK-NOT: mlg_tensor.empty
  // CHECK:     [[Y:%\w+]], [[TANGENT:%\w+]] = mlg_tensor.for(%n, %x, %v) : f32[], f32[] do
  // CHECK:       "chain"
  // CHECK-NOT: mlg_tensor.for
  // CHECK:     mlg_tensor.yield([[Y]], [[TANGENT]])
  mlg_tensor.func {symbol = "main"} do (%x: f32[], %v: f32[], %n: i64[]) {
    %y = mlg_tensor.for(%n, %x) : f32[] do (%i: i64[], %h: f32[]) {
      %t = mlg_tensor.map(%h) {fn = "tanh"} : f32[]
      mlg_tensor.yield(%t)
    }
    %change = mlg_tensor.jvp(%y, %v, %x) : f32[]
    mlg_tensor.yield(%y, %change)
  }
}
