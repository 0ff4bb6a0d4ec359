// RUN: mlgraph opt %s -p mlg-place,mlg-decompose | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  // x[2][1::2][3:5] = part is one update, and y[at, 2:5] += rows is one scatter on all of y.
  // CHECK:      do ([[X:%\w+]]: f32[4, 20] on cpu, {{%\w+}}: f32[2] on cpu, [[Y:%\w+]]: f32[100, 16] on cpu,
  // CHECK-NOT:  mlg_tensor.slice([[X]])
  // CHECK:      mlg_tensor.update([[X]], {{%\w+}}) {starts = [2, 7], steps = [1, 2], axes = []}
  // CHECK-NOT:  mlg_tensor.slice([[Y]])
  // CHECK:      [[FLAT:%\w+]] = mlg_tensor.reshape([[Y]]) : f32[1600, 1]
  // CHECK:      mlg_tensor.scatter([[FLAT]], {{.*}} {axis = 0, kind = "sum"}
  // CHECK-NOT:  mlg_tensor.update
  mlg_tensor.func {symbol = "main"} do (%x: f32[4, 20], %part: f32[2], %y: f32[100, 16], %at: i64[2], %rows: f32[2, 3]) {
    %odd = mlg_tensor.slice(%x) {starts = [2, 1], steps = [1, 2], axes = []} : f32[1, 10]
    %row = mlg_tensor.reshape(%odd) : f32[10]
    %changed = mlg_tensor.update(%row, %part) {starts = [3], steps = [1], axes = []} : f32[10]
    %back = mlg_tensor.reshape(%changed) : f32[1, 10]
    %a = mlg_tensor.update(%x, %back) {starts = [2, 1], steps = [1, 2], axes = []} : f32[4, 20]
    %columns = mlg_tensor.slice(%y) {starts = [0, 2], steps = [1, 1], axes = []} : f32[100, 3]
    %added = mlg_tensor.scatter(%columns, %at, %rows) {axis = 0, kind = "sum"} : f32[100, 3]
    %b = mlg_tensor.update(%y, %added) {starts = [0, 2], steps = [1, 1], axes = []} : f32[100, 16]
    mlg_tensor.yield(%a, %b)
  }
}
