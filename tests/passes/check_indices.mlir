// RUN: mlgraph opt %s -p mlg-check-indices | filecheck %s

builtin.module {
  // CHECK:      [[SAFE:%\w+]] = mlg_tensor.check_index(%i) {low = 0, size = 4
  // CHECK-NEXT: mlg_tensor.gather(%x, [[SAFE]])
  mlg_tensor.func {symbol = "main"} do (%x: f32[4], %i: i64[2]) {
    %y = mlg_tensor.gather(%x, %i) {axis = 0} : f32[2]
    mlg_tensor.yield(%y)
  }
}
