// RUN: mlgraph opt %s -p mlg-place,mlg-split-loops | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  mlg_tensor.func {symbol = "main"} do (%start: f32[200, 3], %zero: f32[]) {
    %ten = mlg_tensor.constant {elements = i64 "10"} : i64[]

    // Each row sums its own terms. The rows meet once, behind the loop, and a second loop adds up the total.
    // CHECK:      mlg_tensor.empty : f32[10, 200]
    // CHECK:      mlg_tensor.for
    // CHECK:      {fn = "sin"}
    // CHECK-NEXT: {kind = "sum", axes = [1]} : f32[200]
    // CHECK:      mlg_tensor.yield
    // CHECK-NEXT: }
    // CHECK-NEXT: {kind = "sum", axes = [1]} : f32[10]
    // CHECK:      mlg_tensor.for
    // CHECK:      {fn = "add"} : f32[]
    // CHECK:      mlg_tensor.yield
    %end, %cost = mlg_tensor.for(%ten, %start, %zero) : f32[200, 3], f32[] do (%t: i64[], %y: f32[200, 3], %total: f32[]) {
      %turned = mlg_tensor.slice(%y) {starts = [0, 2], steps = [1, -1], axes = []} : f32[200, 3]
      %next = mlg_tensor.map(%turned) {fn = "sin"} : f32[200, 3]
      %sum = mlg_tensor.reduce(%next) {kind = "sum", axes = [0, 1]} : f32[]
      %more = mlg_tensor.map(%total, %sum) {fn = "add"} : f32[]
      mlg_tensor.yield(%next, %more)
    }

    // Here the rows read their sum back, so the loop stays whole.
    // CHECK-NOT:  mlg_tensor.empty
    // CHECK:      mlg_tensor.for
    // CHECK-NEXT: {kind = "sum", axes = [0]} : f32[3]
    %last = mlg_tensor.for(%ten, %end) : f32[200, 3] do (%s: i64[], %z: f32[200, 3]) {
      %sums = mlg_tensor.reduce(%z) {kind = "sum", axes = [0]} : f32[3]
      %row = mlg_tensor.reshape(%sums) : f32[1, 3]
      %spread = mlg_tensor.broadcast(%row) : f32[200, 3]
      %scaled = mlg_tensor.map(%z, %spread) {fn = "divide"} : f32[200, 3]
      mlg_tensor.yield(%scaled)
    }
    mlg_tensor.yield(%last, %cost)
  }
}
