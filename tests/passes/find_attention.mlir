// RUN: mlgraph opt %s -p mlg-find-attention | filecheck %s

builtin.module {
  // The work between the products is a function of the scores, and of what else it reads.
  // CHECK:      symbol = "attention_logits.1"} {{.*}} do ([[S:%\w+]]: f32[1, 1024, 1024], %{{\w+}}: f32[1, 1024])
  // CHECK:        mlg_tensor.map([[S]], %{{\w+}}) {fn = "add"}
  // CHECK:      symbol = "attention.decomposition.1"
  // CHECK:      symbol = "main"
  mlg_tensor.func {symbol = "main"} do (%q: f32[1024, 8], %k: f32[8, 1024], %v: f32[1024, 4], %bias: f32[1, 1024]) {
    // CHECK-NOT:  f32[1024, 1024]
    // CHECK:      mlg_tensor.composite({{.*}}, %bias) {symbol = "attention", {{.*}} : f32[1, 1024, 4], f32[1, 1024, 1], f32[1, 1024, 1]
    %s = mlg_tensor.contract(%q, %k) : f32[1024, 1024]
    %b = mlg_tensor.broadcast(%bias) : f32[1024, 1024]
    %z = mlg_tensor.map(%s, %b) {fn = "add"} : f32[1024, 1024]
    %m = mlg_tensor.reduce(%z) {kind = "max", axes = [1]} : f32[1024]
    %m1 = mlg_tensor.reshape(%m) : f32[1024, 1]
    %m2 = mlg_tensor.broadcast(%m1) : f32[1024, 1024]
    %d = mlg_tensor.map(%z, %m2) {fn = "subtract"} : f32[1024, 1024]
    %e = mlg_tensor.map(%d) {fn = "exp"} : f32[1024, 1024]
    %l = mlg_tensor.reduce(%e) {kind = "sum", axes = [1]} : f32[1024]
    %l1 = mlg_tensor.reshape(%l) : f32[1024, 1]
    %l2 = mlg_tensor.broadcast(%l1) : f32[1024, 1024]
    // The division is done once for each query.
    // CHECK-NOT:  f32[1024, 1024]
    // CHECK:      {fn = "divide"} : f32[1, 1024, 1]
    // CHECK-NOT:  f32[1024, 1024]
    // CHECK:      mlg_tensor.yield
    %p = mlg_tensor.map(%e, %l2) {fn = "divide"} : f32[1024, 1024]
    %y = mlg_tensor.contract(%p, %v) : f32[1024, 4]
    mlg_tensor.yield(%y)
  }
}
