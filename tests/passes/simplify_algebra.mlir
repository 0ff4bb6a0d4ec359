// RUN: mlgraph opt %s -p mlg-simplify | filecheck %s

builtin.module {
  mlg_tensor.func {symbol = "main"} do (%x: f32[4]) {
    // Times one and plus -0.0 change nothing. Plus 0.0 changes -0.0, and times zero keeps a NaN.
    // CHECK:      [[ZERO:%\w+]] = mlg_tensor.constant {elements = f32 "0.0"}
    // CHECK-NEXT: [[KEPT:%\w+]] = mlg_tensor.map(%{{\w+}}, [[ZERO]]) {fn = "add"}
    // CHECK-NEXT: [[NAN:%\w+]] = mlg_tensor.map([[KEPT]], [[ZERO]]) {fn = "multiply"}
    %one = mlg_tensor.constant {elements = f32 "1.0"} : f32[4]
    %minus_zero = mlg_tensor.constant {elements = f32 "-0.0"} : f32[4]
    %zero = mlg_tensor.constant {elements = f32 "0.0"} : f32[4]
    %a = mlg_tensor.map(%x, %one) {fn = "multiply"} : f32[4]
    %b = mlg_tensor.map(%a, %minus_zero) {fn = "add"} : f32[4]
    %c = mlg_tensor.map(%b, %zero) {fn = "add"} : f32[4]
    %d = mlg_tensor.map(%c, %zero) {fn = "multiply"} : f32[4]
    // The exponent folds to 2, the two squares are one, and so is a choice between them.
    // CHECK-NEXT: [[SQUARE:%\w+]] = mlg_tensor.map([[NAN]], [[NAN]]) {fn = "multiply"}
    // CHECK-NEXT: mlg_tensor.yield([[SQUARE]], [[SQUARE]])
    %two = mlg_tensor.map(%one, %one) {fn = "add"} : f32[4]
    %e = mlg_tensor.map(%d, %two) {fn = "power"} : f32[4]
    %f = mlg_tensor.map(%d, %d) {fn = "multiply"} : f32[4]
    %less = mlg_tensor.map(%x, %one) {fn = "less"} : bool[4]
    %g = mlg_tensor.map(%less, %e, %f) {fn = "where"} : f32[4]
    mlg_tensor.yield(%e, %g)
  }
}
