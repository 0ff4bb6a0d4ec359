// RUN: mlgraph opt %s -p mlg-anchor-variables | filecheck %s

builtin.module {
  // The read before the branch gets a zero, whose gradient counts unless the branch wrote the state.
  // CHECK:      [[ZERO:%\w+]] = mlg_tensor.identity(%{{\w+}}) {role = "anchor"}
  // CHECK:      [[NUDGED:%\w+]] = mlg_tensor.map(%w, [[ZERO]]) {fn = "add"}
  // CHECK:      %y = mlg_tensor.map([[NUDGED]]) {fn = "sin"}
  // CHECK:      %now, [[WRITE:%\w+]] = mlg_tensor.if(%c) : f32[], i64[]
  // CHECK:      [[COUNTS:%\w+]] = mlg_tensor.map([[WRITE]], %{{\w+}}) {fn = "less_equal"}
  // CHECK:      %g, [[EARLIER:%\w+]] = mlg_tensor.grad(%y, %{{\w+}}, [[ZERO]]) : f32[], f32[]
  // CHECK:      mlg_tensor.map([[COUNTS]], [[EARLIER]], %{{\w+}}) {fn = "where"}
  mlg_tensor.func {symbol = "main"} do (%w: f32[], %c: bool[]) {
    %y = mlg_tensor.map(%w) {fn = "sin"} : f32[]
    %now = mlg_tensor.if(%c) : f32[] do () {
      %new = mlg_tensor.map(%w) {fn = "exp"} : f32[]
      mlg_tensor.yield(%new)
    } do () {
      mlg_tensor.yield(%w)
    }
    %g = mlg_tensor.grad(%y, %now) {states = [0]} : f32[]
    mlg_tensor.yield(%g)
  }
}
