// RUN: mlgraph opt %s -p mlg-check-pins | filecheck %s

builtin.module {
  // Without strict placement, a pin that cannot be met is only a warning, and nothing changes.
  // CHECK: mlg_tensor.map(%x) {fn = "exp"} attributes {mlg.pin = #mlg_tensor.text<"gpu">} : f32[4]
  mlg_tensor.func {symbol = "main"} do (%x: f32[4]) {
    %y = mlg_tensor.map(%x) {fn = "exp"} attributes {mlg.pin = #mlg_tensor.text<"gpu">} : f32[4]
    mlg_tensor.yield(%y)
  }
}
