// RUN: mlgraph opt %s -p mlg-note-readiness | filecheck %s

builtin.module {
  mlg_tensor.func {symbol = "layers"} do (%late: f32[], %early: f32[]) {
    %h = mlg_tensor.map(%early) {fn = "exp"} : f32[]
    %y = mlg_tensor.map(%h, %late) {fn = "multiply"} : f32[]
    mlg_tensor.yield(%y)
  }
  // The variable that the callee uses last has its gradient first. What is no gradient gets 0.
  // CHECK: mlg_tensor.collective{{.*}}readiness = [1, 2, 0]
  mlg_tensor.func {symbol = "main"} do (%a: f32[], %b: f32[]) {
    %y = mlg_tensor.call(%a, %b) {callee = "layers"} : f32[]
    %da, %db = mlg_tensor.grad(%y, %a, %b) : f32[], f32[]
    %scaled = mlg_tensor.map(%db, %y) {fn = "divide"} : f32[]
    %p, %q, %r = mlg_tensor.collective(%da, %scaled, %y) {kind = "all_sum", ranks = 2} : f32[], f32[], f32[]
    mlg_tensor.yield(%p, %q, %r)
  }
}
