// RUN: mlgraph opt %s -p mlg-find-attention | filecheck %s

builtin.module {
  // CHECK:      symbol = "main"
  mlg_tensor.func {symbol = "main"} do (%q: bf16[1024, 8], %k: bf16[8, 1024], %v: bf16[1024, 4]) {
    // The composite takes the halves as they are. Its results and the division are f32, and only the output is rounded.
    // CHECK-NOT:  mlg_tensor.cast
    // CHECK:      mlg_tensor.composite({{.*}}half{{.*}}bf16{{.*}} : f32[1, 1024, 4], f32[1, 1024, 1], f32[1, 1024, 1]
    // CHECK-NOT:  mlg_tensor.cast
    // CHECK:      {fn = "divide"} : f32[1, 1024, 1]
    // CHECK:      [[Y:%\w+]] = mlg_tensor.cast({{.*}}) : bf16[1024, 4]
    // CHECK-NEXT: mlg_tensor.yield([[Y]])
    %s = mlg_tensor.contract(%q, %k) : bf16[1024, 1024]
    %e = mlg_tensor.map(%s) {fn = "exp"} : bf16[1024, 1024]
    %l = mlg_tensor.reduce(%e) {kind = "sum", axes = [1]} : bf16[1024]
    %l1 = mlg_tensor.reshape(%l) : bf16[1024, 1]
    %l2 = mlg_tensor.broadcast(%l1) : bf16[1024, 1024]
    %p = mlg_tensor.map(%e, %l2) {fn = "divide"} : bf16[1024, 1024]
    %y = mlg_tensor.contract(%p, %v) : bf16[1024, 4]
    mlg_tensor.yield(%y)
  }
}
