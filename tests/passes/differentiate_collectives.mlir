// RUN: mlgraph opt %s -p mlg-differentiate,mlg-remove-dead-code | filecheck %s

builtin.module {
  // Each collective notes how the derivative passes its operands, and the transposes come in reverse order.
  // CHECK: mlg_tensor.collective(%x, %x, %c) {kind = "all_sum", ranks = 2, role = "dv-"}
  // CHECK: {kind = "all_gather", ranks = 2, role = "d"}
  // CHECK: [[OWN:%\w+]] = mlg_tensor.collective({{%\w+}}) {kind = "sum_scatter", ranks = 2, role = "gradient 0 of d"} : f32[3]
  // CHECK: [[G:%\w+]] = mlg_tensor.collective([[OWN]]) {kind = "all_sum", ranks = 2, role = "gradient 0 of dv-"}
  // CHECK: mlg_tensor.yield([[G]])
  mlg_tensor.func {symbol = "main"} do (%x: f32[3], %c: f32[3]) {
    %sum, %unused, %other = mlg_tensor.collective(%x, %x, %c) {kind = "all_sum", ranks = 2} : f32[3], f32[3], f32[3]
    %stack = mlg_tensor.collective(%sum) {kind = "all_gather", ranks = 2} : f32[2, 3]
    %y = mlg_tensor.reduce(%stack) {kind = "sum", axes = [0, 1]} : f32[]
    %g = mlg_tensor.grad(%y, %x) : f32[3]
    mlg_tensor.yield(%g)
  }
}
