// RUN: mlgraph opt %s -p mlg-stabilize | filecheck %s

builtin.module {
  // The callee also returns the stable logarithm, and the caller indexes that.
  // CHECK:      symbol = "chance"
  // CHECK:        {fn = "log1p"}
  // CHECK:        mlg_tensor.yield(%p, %{{\w+}})
  mlg_tensor.func {symbol = "chance"} do (%z: f32[4]) {
    %p = mlg_tensor.map(%z) {fn = "sigmoid"} : f32[4]
    mlg_tensor.yield(%p)
  }
  // CHECK:      symbol = "main"
  // CHECK-NEXT:   %{{\w+}}, [[LOGS:%\w+]] = mlg_tensor.call(%x) {callee = "chance"} : f32[4], f32[4]
  // CHECK-NEXT:   [[PICKED:%\w+]] = mlg_tensor.gather([[LOGS]], %i)
  // CHECK-NEXT:   mlg_tensor.yield([[PICKED]])
  mlg_tensor.func {symbol = "main"} do (%x: f32[4], %i: i64[2]) {
    %all = mlg_tensor.call(%x) {callee = "chance"} : f32[4]
    %some = mlg_tensor.gather(%all, %i) {axis = 0} : f32[2]
    %log = mlg_tensor.map(%some) {fn = "log"} : f32[2]
    mlg_tensor.yield(%log)
  }
}
